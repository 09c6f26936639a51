# Three nodes in three zones, with mutual TLS. docs/deploying.md says how to make the image and the two secrets.
apiVersion: v1
kind: Service
metadata:
  name: tailrace
  labels:
    app.kubernetes.io/name: tailrace
spec:
  clusterIP: None
  # A node is ready only once it has a quorum, for which it needs the others' names.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tailrace
  ports:
    - name: https
      port: 7400
      targetPort: https
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tailrace
  labels:
    app.kubernetes.io/name: tailrace
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tailrace
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tailrace
  labels:
    app.kubernetes.io/name: tailrace
spec:
  serviceName: tailrace
  replicas: 3
  # Started in order, the first pod would wait for a quorum and the others for the first.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: tailrace
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tailrace
    spec:
      # SIGTERM is the drain. It needs 10 s, and another second for each 100 tasks.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          # A volume ties its pod to a zone for good, so wait for a third zone rather than double up.
          minDomains: 3
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tailrace
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tailrace
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: tailrace
          # Yours, built from docker/Dockerfile.
          image: registry.example/tailrace:0.2.0
          args:
            - node
            - --data-dir=/var/lib/tailrace
            - --listen=0.0.0.0:7400
            - --advertise=$(POD_NAME).tailrace:7400
            - --zone=$(ZONE)
            # The same for any number of replicas from three up.
            - --join=tailrace-0.tailrace:7400,tailrace-1.tailrace:7400,tailrace-2.tailrace:7400
            - --bootstrap
            - --memory=256MiB
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            # Kubernetes copies this label from the pod's machine since 1.35. Without it, the zone is "default".
            - name: ZONE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['topology.kubernetes.io/zone']
            - name: TAILRACE_TLS_DIR
              value: /etc/tailrace/tls
          ports:
            - name: https
              containerPort: 7400
          # Not /readyz: restarting a node does not bring back a lost quorum.
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /readyz}
            # DNS may give the leader a pod's old address for 30 s. Until then the pod cannot vote, so no other may stop.
            initialDelaySeconds: 35
            periodSeconds: 2
            timeoutSeconds: 2
          # No CPU limit: a throttled node renews its lease late.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /var/lib/tailrace}
            - {name: tls, mountPath: /etc/tailrace/tls, readOnly: true}
            - {name: passwords, mountPath: /etc/tailrace/passwords, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: tailrace-tls, defaultMode: 0440}
        - name: passwords
          secret: {secretName: tailrace-passwords, defaultMode: 0440, optional: true}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            # Raft needs little. The rest is for `verify`, and for transactions that are held until they commit.
            storage: 20Gi
