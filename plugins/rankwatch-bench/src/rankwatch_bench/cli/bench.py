"""`rankwatch bench`"""

RANKWATCH_API = 1
