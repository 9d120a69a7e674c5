"""Every use of a private name of TRL or transformers, behind methods and functions of our own.

`contracts` lists those names, and checks at start-up that the installed releases still have them. The rest of the
package uses only public names, so a new release of TRL is dealt with here.
"""
