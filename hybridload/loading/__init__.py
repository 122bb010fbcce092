"""From a checkpoint, by way of a device and a plan, to a running model."""
