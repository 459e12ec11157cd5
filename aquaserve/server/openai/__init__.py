"""OpenAI's dialect: translates its bodies into generation requests, and outputs into its replies."""
