"""What records say, in sentences and as an HTML page. Nothing here needs torch."""

from .diagnosis import Diagnosis, batches_needed, diagnose
from .findings import findings, summary
from .page import write_page, write_report, write_sweep_page
from .result import Result

__all__ = [
    "Diagnosis",
    "Result",
    "batches_needed",
    "diagnose",
    "findings",
    "summary",
    "write_page",
    "write_report",
    "write_sweep_page",
]
