"""The command group, the options that commands share, and the demo."""
