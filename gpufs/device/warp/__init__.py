"""What lanes can do by themselves: loads, atomics, collectives, copies and CRCs."""
