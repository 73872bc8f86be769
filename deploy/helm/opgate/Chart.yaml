apiVersion: v2
name: opgate
description: A trigger engine for MongoDB
type: application
version: 0.1.0
appVersion: 0.1.0
# The disruption budgets use `unhealthyPodEvictionPolicy`, which is on by default from 1.27.
kubeVersion: ">=1.27.0-0"
