"""A chapter's record, the batch run, plots and the report."""
