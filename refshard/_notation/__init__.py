"""Reading and writing the notations of `docs/spec/notations.md`.

Each notation's module has readers, which take a `Scanner`, and a writer. A reader gives a `Draft`,
because the mesh may stand later in the text; `anchors` locates the drafts, and `find`
completes them.
"""
