"""Turns measured rows into tables, CSV files, plots and a page, and reads the files back."""
