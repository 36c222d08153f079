"""Scenes on a web server or in an object store, as one more source of pages. Needs the ``remote`` extra."""
