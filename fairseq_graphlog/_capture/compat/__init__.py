"""Every private call into torch, and every change to the process."""
