"""Files as a whole: opens and closes, names, views, and the report of an error."""
