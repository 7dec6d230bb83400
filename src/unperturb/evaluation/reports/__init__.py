"""A report as files for people: tables, figures and a page."""
