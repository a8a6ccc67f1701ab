"""What can be shown afterwards: the audit log, its signing key, the kernel's state."""
