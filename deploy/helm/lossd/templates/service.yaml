# Headless: a client's connections must all reach the server that holds its lease.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "lossd.name" . }}
  labels: {{- include "lossd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A server's other hosts must find the first, which is not ready until they have joined.
  publishNotReadyAddresses: {{ gt (int .Values.shards.hosts) 1 }}
  selector:
    {{- include "lossd.selector" . | nindent 4 }}
    app.kubernetes.io/component: host0
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
