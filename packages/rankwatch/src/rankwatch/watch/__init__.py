"""What runs outside the ranks: the launch, the probes, the watchdog loop and the run folder."""
