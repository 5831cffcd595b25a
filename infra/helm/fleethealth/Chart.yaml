apiVersion: v2
name: fleethealth
description: A control plane that keeps a GPU fleet healthy
version: 0.1.0
appVersion: 0.1.0
