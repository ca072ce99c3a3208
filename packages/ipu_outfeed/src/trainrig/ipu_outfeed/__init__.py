"""Every step's loss, predictions and labels out of a compiled training loop."""
