apiVersion: v2
name: fleethealth
description: A control plane that keeps a GPU fleet healthy
version: 0.2.0
appVersion: 0.2.0
