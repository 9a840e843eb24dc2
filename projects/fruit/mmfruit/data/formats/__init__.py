"""One module per annotation format. A reader adds to a `RawAnnotations`; a writer fills a new directory."""
