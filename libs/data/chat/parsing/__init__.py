"""Reading the parts of one record (messages, tools, token ids), while keeping account of every key."""
