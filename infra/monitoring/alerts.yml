# Prometheus alert rules for the API's /metrics. Test them with: promtool test rules alerts-test.yml
groups:
  - name: fleethealth
    rules:
      - alert: FleethealthAlive
        expr: time() - max(fleethealth_controller_time_seconds) < 60
        labels: {severity: none}
        annotations:
          summary: Fires while the controller commits. Route it to a dead man's switch, which pages when it stops.
      - alert: FleethealthUnseen
        expr: absent(fleethealth_controller_time_seconds)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No fleethealth API is being scraped.
      - alert: FleethealthRoleMissing
        expr: >-
          (absent(fleethealth_role_active{role="scanner"} == 1)
          or absent(fleethealth_role_active{role="triage"} == 1)
          or absent(fleethealth_role_active{role="controller"} == 1))
          and on () fleethealth_controller_time_seconds
        for: 2m
        labels: {severity: page}
        annotations:
          summary: A scanner, triage worker or leading controller is missing. Run `fleethealth doctor`.
      - alert: FleethealthRoleBehind
        expr: max by (role) (fleethealth_role_lag_seconds{role!="metrics"}) > 60
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The role is over a minute behind, and verdicts are going stale. Run `fleethealth doctor`.
      - alert: FleethealthPagesUndelivered
        expr: max(fleethealth_undelivered_notices) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The controller cannot deliver its pages or tickets. Its log says why.
      # This and the next are for a site that has not set up the controller's own pages.
      - alert: FleethealthOpenIncident
        expr: max by (rule) (fleethealth_incidents{rule=~"outage|correlated"}) > 0
        labels: {severity: page}
        annotations:
          summary: Many hosts have failed together. See the dashboard.
      - alert: FleethealthHostsBlocked
        expr: max(fleethealth_blocked_hosts) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: Blamed hosts wait for room or for a person. Run `fleethealth hosts --state cordoned`.
      - alert: FleethealthDeadLetters
        expr: sum(increase(fleethealth_role_records_total{what="dead letters"}[10m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: Records are being refused. The scanners' logs say why.
