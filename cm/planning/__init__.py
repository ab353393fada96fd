"""From flags to an immutable plan. Nothing here reads a file or a device."""
