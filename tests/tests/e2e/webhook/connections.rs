//! Connections to an endpoint: they are used again, replaced once the server has closed them, and go through a proxy.

use std::sync::{Arc, Mutex};

use bson::doc;
use opgate_tests::{Authority, Webhook, eventually_eq};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::watch,
};

use super::{Shop, ids};

/// `ann:secret`
const LOGIN: &str = "Basic YW5uOnNlY3JldA==";

/// Demands a login, and records the head of each connection's first request.
/// It opens a tunnel for `CONNECT`, and passes all else to `plain`.
struct Proxy {
    address: String,
    heads: Arc<Mutex<Vec<String>>>,
    /// Each connection holds a receiver, and closes when this changes.
    hang_up: watch::Sender<()>,
}

impl Proxy {
    async fn start(plain: &Webhook) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let proxy = Self { address, heads: Arc::default(), hang_up: watch::Sender::new(()) };
        let (plain, heads, hang_up) = (plain.url().replace("http://", ""), proxy.heads.clone(), proxy.hang_up.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (serve, mut hang_up) = (Self::serve(client, plain.clone(), heads.clone()), hang_up.subscribe());
                tokio::spawn(async move {
                    tokio::select! { _ = serve => {}, _ = hang_up.changed() => {} }
                });
            }
        });
        proxy
    }

    async fn serve(client: TcpStream, plain: String, heads: Arc<Mutex<Vec<String>>>) -> std::io::Result<()> {
        let (mut client, mut head) = (BufReader::new(client), String::new());
        while client.read_line(&mut head).await? > 2 {}
        heads.lock().unwrap().push(head.to_lowercase());
        if !head.contains(LOGIN) {
            return client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n").await;
        }
        let tunnel = head.strip_prefix("CONNECT ").and_then(|rest| rest.split(' ').next());
        let mut server = TcpStream::connect(tunnel.unwrap_or(&plain)).await?;
        match tunnel {
            Some(_) => client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?,
            None => server.write_all(head.as_bytes()).await?,
        }
        copy_bidirectional(&mut client, &mut server).await.map(drop)
    }
}

#[tokio::test]
async fn requests_use_the_proxy_of_the_environment_and_keep_their_connection_until_it_is_closed() {
    let (shop, authority) = (Shop::open().await, Authority::generate());
    let (secure, proxy) = (Webhook::with_tls(&authority, false).await, Proxy::start(&shop.hook).await);
    let sinks = format!(
        "sinks: [rest: {{name: plain, url: '${{HOOK}}/in?a=b', concurrency: 1}},
                 rest: {{name: secure, url: '{}', concurrency: 1, tls: {{ca_file: '{}'}}}}]",
        secure.url(),
        authority.ca_file()
    );
    let url = format!("http://ann:secret@{}", proxy.address);
    let variables = [("ALL_PROXY", &*url), ("HTTP_PROXY", &url), ("HTTPS_PROXY", &url), ("NO_PROXY", "")];
    let opgate = variables.iter().fold(shop.opgate(&[&sinks]), |opgate, (name, value)| opgate.env(name, value));
    let _opgate = opgate.start().await;
    let deliver = async |new: std::ops::Range<i64>| {
        shop.insert(new.clone().map(|id| doc! {"_id": id})).await;
        for hook in [&shop.hook, &secure] {
            eventually_eq("the events", Vec::from_iter(0..new.end), async || ids(&hook.events())).await;
        }
    };

    deliver(0..20).await;
    let heads = proxy.heads.lock().unwrap().clone();
    assert!(heads.len() < 10, "{heads:?}");
    for start in [format!("post {}/in?a=b ", shop.hook.url()), secure.url().replace("https://", "connect ")] {
        let head = heads.iter().find(|head| head.starts_with(&start)).unwrap_or_else(|| panic!("{start}: {heads:?}"));
        assert!(head.contains(&format!("proxy-authorization: {LOGIN}").to_lowercase()), "{head}");
    }

    proxy.hang_up.send_replace(());
    proxy.hang_up.closed().await;
    deliver(20..22).await;
    assert!(proxy.heads.lock().unwrap().len() >= heads.len() + 2);
}

#[tokio::test]
async fn https_proxy_carries_tls_to_a_self_signed_server_unless_no_proxy_lists_it_and_a_refusal_names_the_proxy() {
    let (shop, own) = (Shop::open().await, Authority::self_signed());
    let (tunnelled, exempt) = (Webhook::with_tls(&own, false).await, Webhook::with_tls(&own, false).await);
    let proxy = Proxy::start(&shop.hook).await;
    let trusting = |name: &str, hook: &Webhook| {
        format!("rest: {{name: {name}, url: '{}', tls: {{ca_file: '{}'}}}}", hook.url(), own.ca_file())
    };
    let sinks = format!(
        "sinks: [{}, {}, rest: {{name: plain, url: '${{HOOK}}'}}, rest: {{name: doubting, url: '{}/doubting'}}]",
        trusting("tunnelled", &tunnelled),
        trusting("exempt", &exempt),
        tunnelled.url(),
    );
    let no_proxy = format!("*.internal.example,{}", exempt.url().replace("https://", ""));
    let with_login = |login: &str| {
        let opgate = shop.opgate(&[&sinks]).env("HTTPS_PROXY", &format!("http://{login}@{}", proxy.address));
        opgate.env("NO_PROXY", &no_proxy).env("HTTP_PROXY", "").env("ALL_PROXY", "")
    };
    let (admitted, refused) = tokio::join!(with_login("ann:secret").start(), with_login("ann:hush-7c1e").start());
    shop.insert([doc! {"_id": 1}]).await;

    tokio::join!(tunnelled.wait_accepted(1), exempt.wait_accepted(2), shop.hook.wait_accepted(2));
    admitted.wait_for_log("if its certificate is self-signed").await;
    refused.wait_for_log("the proxy in HTTPS_PROXY: tunnel error: proxy authorization required").await;
    assert!(refused.logs().contains("NO_PROXY") && !refused.logs().contains("hush"), "{}", refused.logs());
    assert!(tunnelled.requests().iter().all(|request| request.path == "/"));
    let (heads, tunnel) = (proxy.heads.lock().unwrap().clone(), tunnelled.url().replace("https://", "connect "));
    assert!(heads.iter().all(|head| head.starts_with(&tunnel)), "{heads:?}");
}
