"""HTML for feature cards, the dashboard and attribution graphs."""
