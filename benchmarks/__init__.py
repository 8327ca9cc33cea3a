"""pgflowq measured beside its peers. docs/explanation/performance.md gives the method."""
