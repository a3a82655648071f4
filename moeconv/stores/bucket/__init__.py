"""A prefix in S3, Google Cloud Storage or Azure Blob Storage."""
