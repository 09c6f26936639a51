//! `docker/kubernetes.yaml`, with the secrets that `docs/deploying.md` makes. The test plays the kubelet.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;
use testbed::fleet::SHARDS;
use testbed::process::{Process, Signal};
use testbed::tailrace::Outcome;
use testbed::{Audit, Kafka, Load, MySql, Tailrace, machine, mysql, wait};

use super::admin::Admin;
use super::container::{Container, Network};
use super::image;
use super::tools::{curl, find, installed, items, output, read, repository, strings, text, yaml};

const MANIFEST: &str = "docker/kubernetes.yaml";
const ZONES: [&str; 3] = ["east-1a", "east-1b", "east-1c"];

fn resources() -> [Value; 3] {
    let documents = yaml(&repository(MANIFEST));
    ["StatefulSet", "Service", "PodDisruptionBudget"].map(|kind| find(&documents, "kind", &kind.into()).clone())
}

struct StatefulSet {
    pod_spec: Value,
    pods: Vec<Container>,
    /// This holds what the operator makes the secrets from.
    desk: PathBuf,
    network: Network,
}

impl StatefulSet {
    fn create() -> Self {
        let desk = machine::scratch("desk");
        Tailrace::command(&["certs", desk.join("tls").to_str().unwrap()]).succeeded();
        machine::write(&desk.join("mysql-password"), mysql::PASSWORD);

        let [set, service, _] = resources();
        let pod_spec = set["spec"]["template"]["spec"].clone();
        let spec = &pod_spec["containers"][0];
        let ordinals = 0..set["spec"]["replicas"].as_u64().unwrap();
        let names: Vec<String> = ordinals
            .map(|index| format!("{}-{index}", text(&set["metadata"]["name"])))
            .collect();
        let host = |name: &str| format!("{name}.{}", text(&service["metadata"]["name"]));
        let port = &find(
            items(&spec["ports"]),
            "name",
            &service["spec"]["ports"][0]["targetPort"],
        )["containerPort"];
        let network = names
            .iter()
            .map(|name| (format!("{}:{port}", host(name)), machine::free_address()))
            .collect();
        let secrets: Vec<(&Value, PathBuf)> = items(&pod_spec["volumes"])
            .iter()
            .map(|volume| {
                (
                    &volume["name"],
                    make_secret(text(&volume["secret"]["secretName"]), &desk),
                )
            })
            .collect();

        let mut pods = Vec::new();
        for (name, zone) in names.iter().zip(ZONES) {
            let environment: Vec<_> = items(&spec["env"]).iter().map(|it| variable(it, name, zone)).collect();
            let expand = |word| {
                environment
                    .iter()
                    .fold(word, |it: String, (k, v)| it.replace(&format!("$({k})"), v))
            };
            let command = image::entrypoint()
                .into_iter()
                .chain(strings(&spec["args"]).into_iter().map(expand));
            let mut pod = Container::new(&host(name), command.collect(), &network);
            pod.environment.extend(environment);
            for mount in items(&spec["volumeMounts"]) {
                let claims = items(&set["spec"]["volumeClaimTemplates"]);
                let folder = if claims.iter().any(|claim| claim["metadata"]["name"] == mount["name"]) {
                    machine::scratch("claim")
                } else {
                    secrets
                        .iter()
                        .find(|(name, _)| **name == mount["name"])
                        .expect("the mount's volume")
                        .1
                        .clone()
                };
                pod.mounts.insert(text(&mount["mountPath"]).into(), folder);
            }
            pods.push(pod);
        }
        Self {
            pod_spec,
            pods,
            desk,
            network,
        }
    }

    fn probe(&self, index: usize, kind: &str) -> Result<String, String> {
        let spec = &self.pod_spec["containers"][0];
        let get = &spec[kind]["httpGet"];
        let port = &find(items(&spec["ports"]), "name", &get["port"])["containerPort"];
        let address = self.pods[index].translate(&format!("0.0.0.0:{port}"));
        curl(&[&format!(
            "{}://{address}{}",
            get["scheme"].as_str().unwrap_or("HTTP"),
            text(&get["path"])
        )])
    }

    /// This method starts a pod while the others are down: it must be left running, and be given no traffic.
    #[track_caller]
    fn start_alone(&self, index: usize) -> Process {
        let process = self.pods[index].start();
        wait::until("the pod says that it waits", || {
            process.log().contains("waiting for a cluster to join")
        });
        self.probe(index, "livenessProbe").unwrap();
        let refusal = self.probe(index, "readinessProbe").unwrap_err();
        assert!(refusal.contains("no lease"), "{refusal}");
        process
    }

    #[track_caller]
    fn wait_until_ready(&self, index: usize) {
        wait::eventually(&format!("pod {index} is ready"), || self.probe(index, "readinessProbe"));
    }

    #[track_caller]
    fn assert_exits_in_grace(&self, process: &mut Process) {
        let grace = Duration::from_secs(self.pod_spec["terminationGracePeriodSeconds"].as_u64().unwrap());
        assert!(process.wait_within(grace).success());
    }
}

impl Admin for StatefulSet {
    fn admin(&self, arguments: &[&str]) -> Outcome {
        let (tls, cluster) = (
            self.desk.join("tls"),
            self.network.values().cloned().collect::<Vec<_>>().join(","),
        );
        Tailrace::command(&[arguments, &["--tls-dir", tls.to_str().unwrap(), "--cluster", &cluster]].concat())
    }
}

fn variable(entry: &Value, pod: &str, zone: &str) -> (String, String) {
    let value = match entry["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
        None => text(&entry["value"]),
        Some("metadata.name") => pod,
        Some("metadata.labels['topology.kubernetes.io/zone']") => zone,
        Some(other) => panic!("the test has no value for {other}"),
    };
    (text(&entry["name"]).into(), value.into())
}

/// This function returns a folder with the files that the manual's command puts in the secret.
fn make_secret(name: &str, desk: &Path) -> PathBuf {
    let (manual, start) = (
        read(repository("docs/deploying.md")),
        format!("kubectl create secret generic {name} "),
    );
    let options = manual
        .lines()
        .find_map(|line| line.strip_prefix(&start))
        .expect("the manual makes each secret");
    let folder = machine::scratch("secret");
    for file in options
        .split_whitespace()
        .filter_map(|option| option.strip_prefix("--from-file="))
    {
        std::fs::copy(desk.join(file), folder.join(Path::new(file).file_name().unwrap())).unwrap();
    }
    folder
}

#[test]
fn the_manifest_fits_the_schemas_of_kubernetes() {
    let validate = |file: &Path, version| {
        output(
            installed("manifests", "venv/bin/kubernetes-validate")
                .args(["--strict", "-k", version])
                .arg(file),
        )
    };
    for version in ["1.30", "1.37"] {
        let report = validate(&repository(MANIFEST), version).unwrap();
        // A kind that it does not know is only a warning.
        assert_eq!(
            report.matches("passed for resource").count(),
            yaml(&repository(MANIFEST)).len(),
            "{report}"
        );
    }
    let misspelt = machine::scratch("manifest").join("misspelt.yaml");
    machine::write(
        &misspelt,
        read(repository(MANIFEST)).replace("readinessProbe", "readyProbe"),
    );
    assert!(validate(&misspelt, "1.37").unwrap_err().contains("readyProbe"));
}

/// This test checks what the schemas allow and plain processes cannot show.
#[test]
fn the_manifests_parts_agree_and_let_a_quorum_form_and_last() {
    let [set, service, budget] = resources();
    let (labels, pod) = (
        &set["spec"]["template"]["metadata"]["labels"],
        &set["spec"]["template"]["spec"],
    );
    let spread = find(
        items(&pod["topologySpreadConstraints"]),
        "topologyKey",
        &"topology.kubernetes.io/zone".into(),
    );
    for selector in [
        &set["spec"]["selector"],
        &budget["spec"]["selector"],
        &spread["labelSelector"],
    ] {
        assert_eq!(selector["matchLabels"], *labels);
    }
    assert_eq!(service["spec"]["selector"], *labels);

    // Pods must all start, and have names, before any is ready.
    assert_eq!(set["spec"]["podManagementPolicy"], "Parallel");
    assert_eq!(set["spec"]["serviceName"], service["metadata"]["name"]);
    assert_eq!(service["spec"]["clusterIP"], "None");
    assert_eq!(service["spec"]["publishNotReadyAddresses"], true);
    assert!(budget["spec"]["maxUnavailable"].as_u64().unwrap() * 2 < set["spec"]["replicas"].as_u64().unwrap());

    let identity = &pod["securityContext"];
    assert_eq!(
        image::instruction("USER"),
        format!("{}:{}", identity["runAsUser"], identity["fsGroup"])
    );
    assert_ne!(identity["runAsUser"], 0);
}

#[test]
fn the_pods_deliver_each_change_once_through_a_rolling_update_a_full_stop_and_a_lost_first_volume() {
    const TASKS: usize = 2 * SHARDS.len();
    let set = StatefulSet::create();
    let mut processes = [set.start_alone(0), set.pods[1].start(), set.pods[2].start()];
    (0..3).for_each(|index| set.wait_until_ready(index));

    let (servers, kafka) = (MySql::shared_pair(), Kafka::shared());
    let mut load = Load::create("shop", &servers, 100);
    let password = set.pods[0].translate("${file:/etc/tailrace/passwords/mysql-password}");
    let audits = [(); 2].map(|()| {
        let pipeline = load
            .pipeline()
            .from(&servers)
            .to(kafka)
            .set("source", "password", &*password);
        set.admin(&["apply", &pipeline.file()]).succeeded();
        Audit::start(kafka, &pipeline)
    });
    let settled_and_delivering = || {
        let cluster = set.settled(ZONES, TASKS);
        audits.iter().for_each(|audit| audit.wait_for_fresh_changes(&SHARDS));
        cluster
    };
    load.start();
    let cluster = settled_and_delivering();
    load.mark();

    for index in (0..3).rev() {
        processes[index].signal(Signal::SIGTERM);
        set.assert_exits_in_grace(&mut processes[index]);
        set.assert_handed_over(ZONES[index]);
        processes[index] = set.pods[index].start();
        set.wait_until_ready(index);
        assert_eq!(settled_and_delivering(), cluster);
    }

    processes.iter_mut().for_each(|process| process.signal(Signal::SIGTERM));
    processes
        .iter_mut()
        .for_each(|process| set.assert_exits_in_grace(process));
    std::fs::remove_dir_all(set.pods[0].translate("/var/lib/tailrace")).unwrap();
    let _processes = [set.start_alone(0), set.pods[1].start(), set.pods[2].start()];
    assert_eq!(settled_and_delivering(), cluster);
    audits.iter().for_each(|audit| audit.verify(&mut load));
}
