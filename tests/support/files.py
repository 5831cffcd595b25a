"""Files that another process reads while a test changes them."""


def rewrite(path, text):
    """In one step. `write_text` first empties the file, and a reader may come just then."""
    (new := path.with_name(f".{path.name}.new")).write_text(text)
    new.replace(path)
