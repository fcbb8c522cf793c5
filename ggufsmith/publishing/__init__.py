"""What goes with a release's files: its report, card and plot, and its way to the hub."""
