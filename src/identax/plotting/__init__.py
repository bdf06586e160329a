"""Every figure. Imported only when one is drawn."""
