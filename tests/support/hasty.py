"""The `rankwatch` command, with less of the grace of `--on-fault kill`, which most tests would only wait out."""

from rankwatch.cli.main import main
from rankwatch.watch import policy

policy._GRACE, policy._PROVISIONAL_GRACE, policy._DEATH_GRACE = 0.5, 4.0, 3.0
main()
