"""Images, videos and reports of the data types and of score dictionaries."""
