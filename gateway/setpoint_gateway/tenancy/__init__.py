"""Who is asking, what they may use, and their quotas."""
