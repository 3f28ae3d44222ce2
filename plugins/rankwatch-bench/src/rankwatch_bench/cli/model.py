"""`rankwatch model`"""

RANKWATCH_API = 1
