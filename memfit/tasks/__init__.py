"""Each task is a module or a package whose `Config` is light, and names its `Task`."""
