// The offsets, sizes and flags in capitals. core.py takes them from the Python modules, and passes them as one macro.
#pragma once

namespace rankwatch {
RANKWATCH_CONSTANTS
}
