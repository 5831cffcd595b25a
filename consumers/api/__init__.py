"""The API role: a read model that rebuilds itself from the topics, the HTTP routes over it, and the dashboard."""
