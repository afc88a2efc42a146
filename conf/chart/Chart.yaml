apiVersion: v2
name: afterpod
description: Keeps the logs, Events and ending of Kubernetes pods after they are deleted
type: application
version: 0.2.0
appVersion: 0.2.0
# A DaemonSet's maxSurge, which lets readers overlap during an upgrade, is stable from 1.25.
kubeVersion: ">=1.25.0-0"
