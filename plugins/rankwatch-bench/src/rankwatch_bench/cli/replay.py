"""`rankwatch replay`"""

RANKWATCH_API = 1
