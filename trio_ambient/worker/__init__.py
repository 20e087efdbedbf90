"""One running ambient agent: intake, dispatch, attempts and draining."""
