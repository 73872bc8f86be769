# Prometheus alert rules for one Opgate deployment, whose processes are all scraped under the job `opgate`.
# docs/monitoring.md explains them. Replicas report the same queue, so the rules combine them by `unit`.
groups:
  - name: opgate
    rules:
      # One alert for all four states, because an owner that keeps crashing moves between them.
      - alert: OpgateStalled
        expr: max by (namespace, job, unit) (opgate_state{job="opgate", state=~"stalled|failing|unowned|starting"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.unit }} has been stalled, failing or without an owner for 5 minutes"
          description: Its changes wait. `opgate status` gives the cause and the fix.

      - alert: OpgateHistoryLost
        expr: max by (namespace, job, unit) (opgate_state{job="opgate", state="history_lost"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.unit }} has stopped, because the oplog no longer holds its position"
          description: "Seek and backfill as docs/runbook.md says, or set `on_history_lost: backfill`."

      - alert: OpgateGap
        expr: time() - (max by (namespace, job, unit) (opgate_last_gap_timestamp_seconds{job="opgate"}) > 0) < 3600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.unit }} has missed changes"
          description: >-
            `opgate status` gives their times and how to send them again. This alert ends after an hour, also if you
            do nothing.

      # The subquery joins the series of successive owners.
      - alert: OpgateOplogRunningOut
        expr: predict_linear(min by (namespace, job, unit) (opgate_oplog_seconds_left{job="opgate"})[15m:1m], 3600) < 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "At this rate, the oplog drops the position of {{ $labels.unit }} within an hour"
          description: Fix what `opgate status` says the source waits for, or enlarge the oplog with `replSetResizeOplog`.

      - alert: OpgateOplogShort
        expr: min by (namespace, job, unit) (opgate_oplog_seconds_left{job="opgate"}) < 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.unit }} would lose changes if it stopped for {{ $value | humanizeDuration }}"
          description: Enlarge the oplog. A replica set that is under an hour old raises this alert too.

      - alert: OpgateLagging
        expr: max by (namespace, job, unit) (opgate_lag_seconds{job="opgate"}) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.unit }} is {{ $value | humanizeDuration }} behind"
          description: For a slow sink, raise its `concurrency`. For a slow script, add processors.

      - alert: OpgateQueueFilling
        expr: >-
          max by (namespace, job, unit) (opgate_queue_bytes{job="opgate"} / opgate_queue_limit_bytes{job="opgate"}) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue {{ $labels.unit }} is {{ $value | humanizePercentage }} full"
          description: When it is full, its source waits or its events are skipped. `opgate status` gives the time left.

      - alert: OpgateDeadLetters
        expr: max by (namespace, job, unit) (opgate_dead_letters{job="opgate"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Dead letters from {{ $labels.unit }}: {{ $value }}"
          description: "`opgate dead-letters list` gives their causes. Replay or discard them to end this alert."

      - alert: OpgateSweepHeld
        expr: max by (namespace, job, unit) (opgate_held_sweep_documents{job="opgate"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A sweep of {{ $labels.unit }} waits for you. Documents that it would remove: {{ $value }}"
          description: "`opgate sweep ROUTE` shows some of them. Add `--confirm` or `--cancel`."

      # Most rules above read control's gauges. The next two say when those are missing or old.
      - alert: OpgateControlMissing
        expr: absent(opgate_status_timestamp_seconds{job="opgate"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Opgate control reports its status
          description: It is down, is not scraped, or has not reached NATS since it started. Most other alerts cannot fire.

      - alert: OpgateStatusStale
        expr: time() - opgate_status_timestamp_seconds{job="opgate"} > 60
        for: 4m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not been able to read Opgate's status for 5 minutes"
          description: NATS is unreachable or hangs, or the stored config is not valid. Run `opgate status`.

      - alert: OpgateProcessDown
        expr: up{job="opgate"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The Opgate process at {{ $labels.instance }} cannot be scraped"
          description: Other replicas of its stage, if there are any, have taken over its work. Read its log.
