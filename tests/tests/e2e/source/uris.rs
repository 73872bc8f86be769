//! Connection strings from other drivers, with a client certificate as the only credential.

use bson::doc;
use opgate_tests::{Authority, Mongo, Opgate, opgate, output, until};

use super::{Shop, access::check};

const NODE: &str = "retryWrites=true&w=majority&socketTimeoutMS=360000&useUnifiedTopology=true&compressors=zstd";
const PYTHON: &str = "retryReads=True;uuidRepresentation=standard;tz_aware=true;maxPoolSize=0;compressors=snappy";
const JAVA: &str = "ssl=true&sslInvalidHostnameAllowed=true&maxLifeTimeMS=1000&wtimeout=60000&compressors=zlib&";

#[tokio::test]
async fn other_drivers_strings_and_x509_work_for_sources_state_sinks_and_commands() {
    let authority = Authority::generate();
    let mongo = Mongo::private().auth().tls(&authority).start().await;
    let mut shop = Shop::on(&mongo).await;
    shop.insert("orders", doc! {"_id": 1}).await;
    let certificate = format!("tlsCertificateKeyFile={}", authority.file("client.pem"));
    let x509 = format!("{}&authMechanism=MONGODB-X509&{certificate}", mongo.uri().replace("root:secret@", ""));
    shop.uri = format!("{x509}&{NODE}");
    check(&shop.orders(""), &["refused the credentials", "the certificate's subject"]).await;
    let user = doc! {"createUser": "CN=client", "roles": [{"role": "readWriteAnyDatabase", "db": "admin"}]};
    mongo.client().database("$external").run_command(user).await.unwrap();

    // Older strings name the user, too.
    let named = x509.replace("://", "://CN%3Dclient@");
    let route = "{name: r, backfill: true, match: {namespace: DB.orders, query: {_id: {$gt: 0}}, follow: true}, \
                 sinks: [{HOOK}, {mongo: {uri: 'SINK', collection: DB.copy, mode: mirror}}]}";
    let config = shop.config("", route).replace("SINK", &format!("{named}&{JAVA}"));
    let _opgate = Opgate::run(&format!("{config}\nstate: {{uri: '{x509}&{PYTHON}'}}")).await;
    shop.until("read 1").await;
    shop.insert("orders", doc! {"_id": 2}).await;
    shop.until("insert 2").await;
    until("the copies", async || shop.collection("copy").count_documents(doc! {}).await.unwrap() == 2).await;

    let discover = async |uri: String| output(opgate(&["discover", "--uri", &uri, shop.db.name()])).await;
    let found = discover(format!("{x509}&{PYTHON}")).await;
    assert!(found.code == 0 && found.stdout.contains("orders"), "{}", found.stderr);
    let refused = discover(format!("{}&tlsCRLFile=secret.pem", mongo.uri())).await;
    assert!(refused.code != 0 && refused.stderr.contains("`tlsCRLFile`"), "{}", refused.stderr);
    assert!(!refused.stderr.contains("secret"), "{}", refused.stderr);

    shop.uri = format!("{}&authMechanism=MONGODB-AWS", mongo.uri());
    check(&shop.orders(""), &["does not offer this authentication mechanism"]).await;
}
