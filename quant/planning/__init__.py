"""Which type each tensor gets: presets, recipes and allocation."""
