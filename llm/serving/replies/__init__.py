"""How a model writes reasoning and tool calls: to parse a reply, and to constrain one."""
