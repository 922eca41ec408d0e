"""Text, tables, HTML pages and plots of plain data. The plots need the matplotlib extra."""
