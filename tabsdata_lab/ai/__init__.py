"""One set of tools for agents, the MCP server that offers them, and Tabby, which uses them."""
