apiVersion: v2
name: aquaserve
description: An OpenAI-compatible LLM server that keeps its KV cache at 2 bits a value
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
