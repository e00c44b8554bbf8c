//! The driver `kubernetes` and `host/deploy`, on a real API server and scheduler. The kubelet is a stand-in, and the
//! models are scripts.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
};

use serde_json::{Value, json};

use super::drivers::{REPORT, conforms, has_snapshots_and_runs_a_program, reuses_its_place, sandbox_of};
use crate::support::{postgres::Postgres, *};

const SANDBOXES: &str = "turnhost-sandboxes";

/// A cluster that has the manifests, shared by the tests that are running.
struct Cluster {
    stand_in: StandIn,
    admin: World,
}

fn program(name: &str) -> PathBuf {
    Path::new(&std::env::var("TEST_KUBERNETES_BIN").expect("tests/kubernetes/setup prints it")).join(name)
}

impl Cluster {
    fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Cluster>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let cluster = shared.upgrade().unwrap_or_else(|| Arc::new(Self::new()));
        *shared = Arc::downgrade(&cluster);
        cluster
    }

    fn new() -> Self {
        let stand_in = StandIn::start(Path::new("python3"), "cluster.py", &[program("").to_str().unwrap()]);
        let admin = Self::join(&stand_in, World::new(), "kubeconfig");
        let cluster = Self { stand_in, admin };
        let manifests = repository().join("host/deploy/kubernetes");
        cluster.kubectl(&format!("apply --warnings-as-errors -f '{}'", manifests.display()));
        // The controller that would make this does not run.
        cluster.kubectl(&format!("-n {SANDBOXES} create serviceaccount default"));
        let mut settings: Value = serde_json::from_str(&cluster.stand_in.read("kubeconfig")).unwrap();
        settings["users"][0]["user"]["token"] =
            cluster.kubectl("-n turnhost create token turnhost").trim().into();
        fs::write(cluster.stand_in.path("hosts-kubeconfig"), settings.to_string()).unwrap();
        cluster
    }

    fn join(stand_in: &StandIn, world: World, kubeconfig: &str) -> World {
        let home = world.path("user");
        stand_in
            .offer(world, &program("kubectl"))
            .env("KUBECONFIG", stand_in.path(kubeconfig))
            .env("HOME", home)
    }

    /// As the administrator. `words` are a shell's.
    fn kubectl(&self, words: &str) -> String {
        self.admin.as_user(&format!("kubectl {words}"))
    }

    fn get(&self, words: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get -o json {words}"))).unwrap()
    }

    /// A world with the hosts' service account, and these further lines in the table `pod`.
    fn host(&self, world: World, pod: &str) -> World {
        let table = "[drivers.kubernetes]\nkind = 'kubernetes'\nimage = 'any'\n[drivers.kubernetes.pod]";
        let world =
            world.config(&format!("driver = 'kubernetes'\n{table}\nnamespace = '{SANDBOXES}'\n{pod}"));
        Self::join(&self.stand_in, world, "hosts-kubeconfig")
    }

    fn pod_of(&self, sandbox: &str) -> Option<Value> {
        let pods = self.get("pods --all-namespaces");
        let is_wanted = |pod: &&Value| text(&pod["metadata"]["name"]).ends_with(sandbox);
        pods["items"].as_array().unwrap().iter().find(is_wanted).cloned()
    }

    fn patch(&self, sandbox: &str, flags: &str, change: Value) {
        let pod = self.pod_of(sandbox).unwrap();
        let name = text(&pod["metadata"]["name"]);
        self.kubectl(&format!("-n {SANDBOXES} patch pod {name} --type merge {flags} -p '{change}'"));
    }

    fn wait_for_file(&self, sandbox: &str, path: &str) {
        let has_it = |name: &String| {
            name.ends_with(sandbox) && self.stand_in.path("places").join(name).join(path).exists()
        };
        wait_until(&format!("the pod has {path}"), || self.stand_in.places().iter().any(has_it));
    }
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().unwrap().iter().map(text)
}

#[test]
#[ignore = "needs TEST_KUBERNETES_BIN, which tests/run sets"]
fn the_driver_conforms_with_the_hosts_rights_and_uses_all_of_them() {
    let cluster = Cluster::shared();
    let world = cluster.host(World::new(), "");
    conforms(&world, &["kubernetes"]);

    // Where WebSockets are not to be had, kubectl speaks SPDY. The stand-in does not, but the API server lets it ask.
    let sandbox = world.create_sandbox(&[]);
    world.exec(&sandbox, "true").exits(0);
    let mut spdy = world.exec_command(&sandbox, &[], "true");
    spdy.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "false");
    assert_has(&Live::start(spdy).finish().stderr, "cannot reach the pod");

    let mut used = BTreeSet::new();
    for line in cluster.stand_in.read("audit.log").split_inclusive('\n').filter(|line| line.ends_with('\n')) {
        let request: Value = serde_json::from_str(line).unwrap();
        // kubectl looks at the namespace only to word an error, and does without.
        if request["objectRef"]["resource"] == "namespaces" {
            continue;
        }
        assert_ne!(request["annotations"]["authorization.k8s.io/decision"], "forbid", "{request}");
        let path = ["resource", "subresource"].map(|part| request["objectRef"][part].as_str());
        if request["objectRef"]["namespace"] == SANDBOXES {
            used.insert((
                text(&request["verb"]).to_owned(),
                Vec::from_iter(path.into_iter().flatten()).join("/"),
            ));
        }
    }
    let roles = cluster.get(&format!("-n {SANDBOXES} role turnhost"));
    let mut granted = BTreeSet::new();
    for rule in roles["rules"].as_array().unwrap() {
        for resource in texts(&rule["resources"]) {
            granted.extend(texts(&rule["verbs"]).map(|verb| (verb.to_owned(), resource.to_owned())));
        }
    }
    assert_eq!(used, granted);
    // That role is all that sets the account apart from any other.
    for namespace in ["turnhost", "default", "kube-system"] {
        let rights = |account| {
            cluster.kubectl(&format!(
                "-n {namespace} auth can-i --list --as system:serviceaccount:turnhost:{account}"
            ))
        };
        let [own, other] = ["turnhost", "other"].map(rights);
        assert_eq!(BTreeSet::from_iter(own.lines()), BTreeSet::from_iter(other.lines()));
    }
}

#[test]
#[ignore = "needs TEST_KUBERNETES_BIN and TEST_POSTGRES_BIN, which tests/run sets"]
fn the_deployments_hosts_are_admitted_and_one_goes_on_in_the_pod_of_another() {
    let cluster = Cluster::shared();
    let spec = cluster.get("-n turnhost deployment turnhost")["spec"]["template"]["spec"].take();
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "host"}, "spec": spec});
    let admit = |pod: &Value| {
        fs::write(cluster.admin.path("pod.json"), pod.to_string()).unwrap();
        cluster.kubectl("-n turnhost create --dry-run=server -f ../pod.json 2>&1 || true")
    };
    assert_has(&admit(&pod), "pod/host created");
    pod["spec"]["securityContext"]["runAsNonRoot"] = false.into();
    assert_has(&admit(&pod), "violates PodSecurity \"restricted");

    let (database, container) = (Postgres::shared(), &spec["containers"][0]);
    let (store, settings) =
        (database.url(&database.database()), cluster.get("-n turnhost configmap turnhost"));
    let steps = [shell("echo home > ~/kept; echo 1 > a"), write("b", "2\n"), shell("cat ~/kept a b")];
    let script = steps.map(|step| calls([step])).into_iter().chain([say("Done.")]);
    let [first, second] = [(); 2].map(|()| {
        let world = cluster
            .host(World::new().script(script.clone()), "")
            .config(text(&settings["data"]["config.toml"]));
        fs::write(world.home().join("signing.key"), "07".repeat(32)).unwrap();
        world.env("TURNHOST_STORE", &store).env("TURNHOST_TOKEN", TOKEN)
    });
    let serve = |world: &World| {
        let listen = format!("0.0.0.0:{}", container["ports"][0]["containerPort"]);
        let words = texts(&container["args"]).map(|word| if word == listen { "127.0.0.1:0" } else { word });
        let server =
            Server::await_address(Live::start(world.command(&Vec::from_iter(words.chain(["--json"])))));
        let probe = format!("GET {}", text(&container["readinessProbe"]["httpGet"]["path"]));
        for host in ["10.1.2.3:7717", "turnhost.turnhost.svc"] {
            assert_eq!(server.send(&probe, &[("authorization", ""), ("host", host)], b"").status, 200);
        }
        server
    };
    let server = serve(&first);
    let path = server.start(json!({"ask": ["write"]}));
    assert_eq!(server.settle(&path)["status"], "parked");
    server.stop();
    fs::remove_dir_all(first.home()).unwrap();

    let (server, run) = (serve(&second), path.rsplit('/').next().unwrap());
    second.cli(&["approve", run]).exits(0);
    wait_until("the run goes on", || server.settle(&path)["status"] != "parked");
    let journal = second.journal(run);
    assert_eq!(journal.outputs().pop().unwrap(), "home\n1\n2\n");
    second.cli(&["sandbox", "stop", &sandbox_of(&journal)]).exits(0);
    assert_eq!(cluster.pod_of(&sandbox_of(&journal)), None);
}

#[test]
#[ignore = "needs TEST_KUBERNETES_BIN, which tests/run sets"]
fn a_pod_has_its_settings_and_no_token_and_is_reused_until_its_end_is_confirmed() {
    let cluster = Cluster::shared();
    cluster.admin.as_user(
        "echo '{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: gvisor}, handler: runsc}' | sed 1i--- | kubectl create -f -",
    );
    let settings = "runtime_class = 'gvisor'\nmax_life_seconds = 3600\nresources.limits.memory = '1Gi'\n\
                    template.metadata.labels.team = 'blue'\ntemplate.spec.automountServiceAccountToken = true\n\
                    template.spec.containers = [{name = 'sandbox', env = [{name = 'FROM_TEMPLATE', value = 'yes'}]}]";
    let world = cluster.host(World::new().commands(&[REPORT]), settings);
    let sandbox = reuses_its_place(&world, &[]);
    assert_eq!(world.exec(&sandbox, "echo $FROM_TEMPLATE $HOME").exits(0).stdout, "yes /home/turnhost\n");

    let pod = cluster.pod_of(&sandbox).unwrap();
    let (spec, name) = (&pod["spec"], text(&pod["metadata"]["name"]));
    let owner = name.split('-').nth(1).unwrap();
    assert_eq!(pod["metadata"]["labels"], json!({"team": "blue", "turnhost.owner": owner}));
    assert_eq!(
        json!([
            spec["runtimeClassName"],
            spec["activeDeadlineSeconds"],
            spec["containers"][0]["resources"]["limits"]
        ]),
        json!(["gvisor", 3600, {"memory": "1Gi"}])
    );
    assert_eq!(
        spec["volumes"],
        json!([{"name": "home", "emptyDir": {}}, {"name": "executor", "emptyDir": {}}])
    );
    assert!(!pod.to_string().contains("of-the-"), "{pod}");

    cluster.patch(&sandbox, "", json!({"metadata": {"labels": {"turnhost.owner": "another"}}}));
    assert_has(&world.exec(&sandbox, "true").stderr, "lacks this store's label");
    cluster.patch(
        &sandbox,
        "",
        json!({"metadata": {"labels": {"turnhost.owner": owner}, "finalizers": ["example.com/held"]}}),
    );
    let world = cluster.host(world, "max_wait_seconds = 1");
    world.cli(&["sandbox", "stop", &sandbox]).refused(&["has not confirmed the end of the pod"]);
    assert_eq!(world.sandboxes().len(), 1);
    cluster.patch(&sandbox, "", json!({"metadata": {"finalizers": null}}));
    let world = cluster.host(world, "");
    world.cli(&["sandbox", "stop", &sandbox]).exits(0);
    assert_eq!((cluster.pod_of(&sandbox), world.sandboxes().len()), (None, 0));
}

#[test]
#[ignore = "needs TEST_KUBERNETES_BIN, which tests/run sets"]
fn an_evicted_pod_gives_its_reason_and_its_workspace_comes_back_from_the_last_snapshot() {
    let cluster = Cluster::shared();
    let steps = [
        "echo run > changed; echo run > both; rm deleted; mkdir d; head -c 3000000 /dev/zero > d/large; mv own.log moved.log",
        "touch uncaptured /tmp/waiting; sleep 600",
        "echo *; cat changed both yours; wc -c < d/large",
    ];
    let script = steps.map(|step| calls([shell(step)])).into_iter().chain([say("Done.")]);
    let world = cluster.host(World::new().script(script), "");
    world.as_user("echo '*.log' > .gitignore; touch changed both deleted yours; echo only > own.log");
    let mut live = world.start(&[]);
    let sandbox = text(&live.until("run.started")["sandbox"]).to_owned();
    cluster.wait_for_file(&sandbox, "tmp/waiting");
    world.as_user("echo user > both; echo user > yours");
    // As a kubelet reports it.
    let status =
        json!({"phase": "Failed", "reason": "Evicted", "message": "The node was low on resource: memory."});
    cluster.patch(&sandbox, "--subresource status", json!({"status": status}));

    let ran = live.finish().exits(0);
    assert_eq!(ran.statuses(), ["ok", "unknown", "ok"]);
    let warnings = ran.warnings().join("\n");
    assert_has(&warnings, "Evicted: The node was low on resource: memory.");
    assert_has(&warnings, "stay since no snapshot has them: \"own.log\"");
    assert_has(&warnings, "the host has changed them too, or the place cannot take them: \"both\"");
    assert_has(
        &ran.outputs()[2],
        "both changed d own.log yours\nrun\nuser\nuser\n3000000\n[The sandbox was lost",
    );
    assert_eq!(
        world.as_user("echo *; cat changed both yours"),
        "both changed d own.log yours\nrun\nuser\nuser\n"
    );
}

#[test]
#[ignore = "needs TEST_KUBERNETES_BIN, which tests/run sets"]
fn a_pod_that_cannot_start_parks_the_run_with_the_clusters_reason() {
    let cluster = Cluster::shared();
    let world = cluster
        .host(World::new().commands(&["echo ran"]), "resources.requests.cpu = 1000\nmax_wait_seconds = 1");
    let parked = world.run(&[]).exits(3);
    assert_eq!((&parked.stopped()["reason"], parked.statuses().len()), (&json!("sandbox"), 0));
    // The scheduler may need longer than that second.
    wait_until("the scheduler's reason is given", || {
        world.resume(&parked.id(), &[]).exits(3).stdout.contains("Insufficient cpu")
    });
    let pod = cluster.pod_of(&sandbox_of(&parked)).unwrap();
    cluster.kubectl(&format!("-n {SANDBOXES} delete pod {}", text(&pod["metadata"]["name"])));
    let world = cluster.host(world, "");
    assert_eq!(world.resume(&parked.id(), &[]).exits(0).outputs(), ["ran\n"]);

    assert_has(
        &world.run(&["--image", "missing"]).exits(3).stdout,
        "ImagePullBackOff: Back-off pulling image",
    );
}

#[test]
#[ignore = "needs TEST_KUBERNETES_BIN, which tests/run sets"]
fn what_the_settings_or_the_cluster_refuse_stops_the_start() {
    let cluster = Cluster::shared();
    for (setting, cause) in [
        ("template.spec.hostNetwork = true", "violates PodSecurity"),
        ("template.spec.nodeSelektor.a = 'b'", "nodeSelektor"),
        ("runtime_class = 'unknown'", "RuntimeClass \"unknown\" not found"),
        ("template.kind = 'Job'", "only the tables `metadata` and `spec`"),
        ("max_life_seconds = 0", "at least 1"),
        ("runtime = 'kata'", "runtime_class"),
    ] {
        cluster.host(World::new(), setting).cli(&["sandbox", "create"]).refused(&[cause]);
    }
}

#[test]
#[ignore = "needs TEST_KUBERNETES_BIN, which tests/run sets"]
fn with_no_settings_a_pod_comes_after_its_policy_and_gc_finds_it_without_its_claim() {
    let cluster = Cluster::shared();
    cluster.kubectl("-n default create serviceaccount default");
    let world = Cluster::join(&cluster.stand_in, World::new(), "kubeconfig");
    world.cli(&["sandbox", "create", "--driver", "kubernetes"]).refused(&["needs an image"]);
    let [used, late] = [(); 2].map(|()| world.create_sandbox(&["--driver", "kubernetes", "--image", "any"]));
    world.exec(&used, "true").exits(0);
    let policy =
        |namespace| cluster.get(&format!("-n {namespace} networkpolicy turnhost-sandboxes"))["spec"].take();
    let selector = json!({"matchExpressions": [{"key": "turnhost.owner", "operator": "Exists"}]});
    assert_eq!(policy("default"), json!({"podSelector": selector, "policyTypes": ["Ingress", "Egress"]}));
    assert_eq!(policy(SANDBOXES), policy("default"));

    cluster.kubectl(r#"patch networkpolicy turnhost-sandboxes --type merge -p '{"spec": {"egress": [{}]}}'"#);
    assert_has(&world.exec(&late, "true").stderr, "no longer denies sandboxes all traffic");
    assert_eq!(cluster.pod_of(&late), None);

    // A request that outlived its host is answered only after the sandbox has been stopped.
    let mut pod = cluster.pod_of(&used).unwrap();
    let name = text(&pod["metadata"]["name"]).replace(&used, &late);
    pod["metadata"] = json!({"name": name, "labels": pod["metadata"]["labels"]});
    for sandbox in [&used, &late] {
        world.cli(&["sandbox", "stop", sandbox]).exits(0);
    }
    fs::write(world.path("pod.json"), pod.to_string()).unwrap();
    world.as_user("kubectl create -f ../pod.json");
    assert_has(&world.cli(&["gc", "--json"]).exits(0).stdout, &late);
    assert_eq!(cluster.pod_of(&late), None);
}

#[test]
#[ignore = "needs TEST_KUBERNETES_BIN, which tests/run sets"]
fn snapshots_and_agent_programs_work_there() {
    let cluster = Cluster::shared();
    has_snapshots_and_runs_a_program(cluster.host(World::new(), ""), &[]);
}
