"""From finished runs to statistics, tables, figures and a page."""
