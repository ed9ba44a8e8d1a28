"""Episodes: any number of model calls and one reward, with tools, an environment or an agent."""
