//! BSON values on their way through a script.

use bson::{Bson, DateTime, Decimal128, doc, oid::ObjectId};
use opgate_tests::Opgate;
use serde_json::json;

use super::Shop;

const HEX: &str = "66f1c0ffee0000000000002a";

#[tokio::test]
async fn decimals_add_up_and_an_untouched_one_keeps_its_digits() {
    let shop = Shop::open().await;
    let routes = "
  - name: orders
    match: {namespace: $DB.orders}
    steps:
      - map: {script: 'd => ({total: d.net + d.tax, dearer: d.net > d.tax, rate: d.long, text: String(d.net)})'}
      - transform: {script: 'e => e.document'}
    sinks: [{rest: {url: '$HOOK/orders', format: extended}}]";
    let _opgate = Opgate::new(&shop.config("", routes)).start().await;
    let (long, decimal) = ("1234567890123456789.012345678901230", |text: &str| text.parse::<Decimal128>().unwrap());
    let order = doc! {"net": decimal("10.50"), "tax": decimal("2.25"), "long": decimal(long)};
    shop.collection("orders").insert_one(order).await.unwrap();

    let expected =
        json!({"total": {"$numberDouble": "12.75"}, "dearer": true, "rate": {"$numberDecimal": long}, "text": "10.50"});
    assert_eq!(shop.bodies("/orders", 1).await, [expected]);
}

#[tokio::test]
async fn a_moved_value_keeps_its_type_for_later_steps_and_sinks() {
    let shop = Shop::open().await;
    let routes = "
  - name: orders
    match: {namespace: $DB.orders}
    steps:
      - map: {file: order.js}
      - lookup: {from: customers, local_field: buyer, as: by_id}
      - lookup: {from: customers, local_field: note, as: by_text}
      - transform: {script: 'e => ({...e.document, order: [e.key._id]})'}
    sinks: [{rest: {url: '$HOOK/orders', format: extended}}]";
    let script = "d => ({
        buyer: d.customerId,
        note: d.text,
        nested: {numbers: [d.long, d.double, d.int], at: d.placed},
        found: findOne({code: d.customerId}, {collection: 'coupons'})._id,
    })";
    let _opgate = Opgate::new(&shop.config("", routes)).file("order.js", script).start().await;
    let (customer, coupon, order) = (ObjectId::parse_str(HEX).unwrap(), ObjectId::new(), ObjectId::new());
    let customers = [doc! {"_id": customer, "name": "Ada"}, doc! {"_id": HEX, "name": "Bo"}];
    shop.collection("customers").insert_many(&customers).await.unwrap();
    shop.collection("coupons").insert_one(doc! {"_id": coupon, "code": HEX}).await.unwrap();
    let placed = DateTime::from_millis(5);
    let fields = doc! {"_id": order, "customerId": customer, "text": HEX, "long": 2_i64, "double": 2.0, "int": 2, "placed": placed};
    shop.collection("orders").insert_one(fields).await.unwrap();

    let expected = doc! {
        "buyer": customer, "note": HEX, "nested": {"numbers": [2_i64, 2.0, 2], "at": placed}, "found": coupon,
        "by_id": &customers[0], "by_text": &customers[1], "order": [order],
    };
    assert_eq!(shop.bodies("/orders", 1).await, [Bson::from(expected).into_canonical_extjson()]);
}
