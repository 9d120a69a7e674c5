"""What records say, in sentences and as an HTML page. Nothing here needs torch."""

from .diagnosis import Diagnosis as Diagnosis
from .diagnosis import batches_needed as batches_needed
from .diagnosis import diagnose as diagnose
from .findings import findings as findings
from .findings import summary as summary
from .page import write_page as write_page
from .page import write_report as write_report
from .page import write_sweep_page as write_sweep_page
from .result import Result as Result
