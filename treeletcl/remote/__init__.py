"""Reading pages of a file on a web server or in an object store. Needs the ``remote`` extra."""
